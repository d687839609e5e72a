"""Writing the files of a plain framework, without that framework. See docs/old-files.md."""
