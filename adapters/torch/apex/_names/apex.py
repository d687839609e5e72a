"""Lets a child process import `apex`: `install` puts the real module in this one's place."""

from mpcore.torch.apex import install

install()
