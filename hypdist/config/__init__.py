"""What users say: the flat `Config` and its TOML files, and how both are resolved into specs."""
