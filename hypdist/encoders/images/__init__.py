"""Images as pixels, for any encoder, and a residual network to train on them from scratch."""
