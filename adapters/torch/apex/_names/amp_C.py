"""Lets a child process import `amp_C`: `install` puts the real module in this one's place."""

from mpcore.torch.apex import install

install()
