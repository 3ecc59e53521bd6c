"""A trained model at work: ranking, metrics, and the classifier that users hold."""
