"""From the bytes of a JSON, TOML or YAML file, as people really type them, to a dict."""
