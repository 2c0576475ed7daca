"""Opens a driver's session with a raylet, and handles what the raylet then sends unasked.

That is workers' output and the reasons for waits, which are printed, and requests for the script
modules or the stacks.
"""

import os
import re
import threading
from collections.abc import Iterator

from roost import protocol as p
from roost.protocol.wire import pack
from roost.rpc.grace_period import reconnect_grace_s
from roost.sdk.client.printing import relay, say
from roost.sdk.client.runtime import inherited_sessions, process
from roost.sdk.client.session import Session, incoming
from roost.sdk.client.transport import SocketTransport, Transport
from roost.sdk.driver.own_output import not_copied
from roost.sdk.inspection import own_stacks
from roost.sdk.runtime_env import script_modules
from roost.state_dir.folder import ADDRESS
from roost.system.errors import ClusterError, Unavailable

_ATTACH_TIMEOUT_S = 30.0


def named_address(address: str | None) -> str:
    """Return the address that the argument or the environment gives, once it is checked.

    The result is HOST:PORT, "auto", "local", or "" if nothing names one.
    """
    if not isinstance(address, str | None):
        raise TypeError(f"address must be a str such as 'HOST:PORT', not {address!r}")
    source = "the address"
    if address in (None, "", "auto"):
        variables = [ADDRESS.variable]
        if process.as_ray:
            variables.append("RAY_ADDRESS")
        for variable in variables:
            if value := os.environ.get(variable, "").strip():
                address, source = value, variable
                break
    # Ray has a second protocol for drivers on other machines. Here one serves all.
    plain = (address or "").removeprefix("ray://")
    if address and not re.fullmatch(r"auto|local|[^/\s]+:\d+", plain):
        # The error leaves the address out, as it may be the dashboard's link with its key.
        raise ValueError(f"{source} is not HOST:PORT, 'auto' or 'local'")
    return plain


def attach(address: str, token: str, hello: p.Attach, temp_dir: str | None) -> Session:
    """Send `hello` to the raylet at `address`, and return the started session.

    It tries the raylet's unix socket if that is on this machine, and then gRPC.
    """
    hello.token = token
    for transport in _transports(address, token, temp_dir):
        messages = incoming(transport)
        deadline = threading.Timer(_ATTACH_TIMEOUT_S, transport.close)
        try:
            deadline.start()
            transport.send(pack([hello]))
            first = next(messages, None)
        except BaseException:
            transport.close()
            raise
        finally:
            deadline.cancel()
        if isinstance(first, p.Welcome):
            if isinstance(transport, SocketTransport):
                transport.let_raylet_trace()
            session = Session(transport, first)
            session.start(messages, _on_message)
            return session
        transport.close()
        if not isinstance(first, p.Goodbye):
            break
        if first.bad_argument:
            raise ValueError(first.detail)
        # A wrong token may mean that the socket is another cluster's, with the same address in
        # another network namespace. So gRPC is tried next.
        if not first.wrong_token:
            raise ClusterError(first.detail)
    raise Unavailable(f"the raylet at {address} did not answer")


def _transports(address: str, token: str, temp_dir: str | None) -> Iterator[Transport]:
    """Yield the links to try, in order. Each is opened only when the last has been given up."""
    if transport := SocketTransport.find(address, temp_dir):
        yield transport
    if not all(isinstance(each.transport, SocketTransport) for each in inherited_sessions):
        # A new channel would share gRPC's poller with the parent, and crash or take the parent's
        # events.
        raise ClusterError(
            "this process was forked while its parent was connected by gRPC, which cannot be used "
            "after a fork: start it with multiprocessing's 'spawn', or fork before init()"
        )
    from roost.sdk.client.grpc_transport import GrpcTransport

    yield GrpcTransport(address, token, reconnect_grace_s())


def _on_message(message: p.Message) -> None:
    """Handle a message from the home raylet, on the session's reader thread."""
    if isinstance(message, p.Output):
        with not_copied():
            relay(message.source, message.text, message.stderr)
    elif isinstance(message, p.ShowReason):
        reason = message.reason
        fix = [f"  Fix: {reason.fix}"] if reason.fix else []
        with not_copied():
            say(f"{message.subject} is waiting. {reason.reason}: {reason.detail}", *fix)
    elif isinstance(message, p.RequestScriptModules):
        script_modules.answer(message)
    elif isinstance(message, p.AskStacks):
        own_stacks.answer(message)
