"""One parameter's fp32 value, and a 16-bit one's gradient."""
