"""How the processes of one run fail together, over whatever messages their framework can exchange.

Each collective comes after an exchange, and so does the end. A process that fails sends its error in the place of its
next message. So the others hear of it wherever they have got to, and nobody waits for good.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mpcore._errors import Error, show


class Apart(Exception):
    """The processes cannot go on together, and all know it."""


@contextmanager
def together(kind: type[Error], *, fail: Callable[[str], object], finish: Callable[[], object]) -> Iterator[None]:
    """All leave this block well, or all with an error: their own, or else one of this `kind`.

    `fail` sends an error's text. `finish` is the last exchange, and like any other it may raise Apart.
    """
    try:
        try:
            yield
        except Apart:
            raise
        except Exception as error:
            fail(str(error) if isinstance(error, Error) else show(error, 900))
            raise
        finish()
    except Apart as error:
        raise kind(str(error)) from None
