"""Tests a session that ends while another thread is using it."""

import errno
from unittest import mock

import pytest

from roost import protocol as p
from roost.exceptions import RaySystemError
from roost.sdk.client.session import Session


def test_a_send_that_shutdown_overtakes_raises_the_sessions_end():
    def close_first(data):
        session.close("it was shut down")
        raise OSError(errno.EBADF, "Bad file descriptor")

    session = Session(mock.Mock(send=close_first), mock.Mock(home="me@here"))
    with pytest.raises(RaySystemError, match="it was shut down"):
        session.send(p.RemoveRefs([]))
