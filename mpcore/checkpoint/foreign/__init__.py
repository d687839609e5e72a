"""Other tools' files, read without those tools and without running anything that they name. See docs/old-files.md."""
