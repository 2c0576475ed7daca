"""Lets a client that has only an address and the token find out how to reach a cluster safely.

The server signs its CA, or the fact that it has none, with the token. So a stranger on the network
can neither pose as the cluster nor make it look unencrypted, and the token is sent only once that
signature has been checked. Drivers, commands and joining raylets call this, and `server` answers.
"""

import hashlib
import hmac
import os
import ssl
from typing import Any

import grpc

from roost.internal import introduction_pb2 as messages
from roost.internal.introduction_pb2_grpc import IntroductionServicer, IntroductionStub
from roost.net.addresses import is_loopback
from roost.rpc import channels
from roost.rpc.call_errors import refused_token, timeout_error, to_cluster_error
from roost.rpc.channels import WRONG_TOKEN, Credentials
from roost.rpc.tls import Tls, certificates_in, presented_certificate
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.state_dir.tls_switch import USE_TLS_VARIABLE, asked_for
from roost.system.errors import TlsError, Unavailable

INTRODUCE = "/roost.internal.Introduction/Introduce"

_TIMEOUT_S = 10.0
_NONCE_BYTES = 32


def credentials_for(address: str, token: str, timeout_s: float = _TIMEOUT_S) -> Credentials:
    """Return credentials with which the token may be sent to this address. It may block."""
    return _introduce(address, token, timeout_s) or Credentials.to_call_with(Tls.current())


def join_through(address: str, token: str, to_serve: bool = False) -> None:
    """Have this service use the TLS of the cluster at `address`, unless it has settings of its own.

    With `to_serve` it also gets the certificate and its key, which are kept only in memory.
    """
    if (found := _introduce(address, token, _TIMEOUT_S, for_service=True)) is None:
        return
    if to_serve and found.roots:
        with found.open(address) as channel:
            try:
                reply = IntroductionStub(channel).GetCertificate(
                    messages.GetCertificateRequest(),
                    metadata=channels.token_metadata(token),
                    timeout=_TIMEOUT_S,
                )
            except grpc.RpcError as error:
                raise to_cluster_error(error, address) from None
        found = Credentials(found.roots, found.name, (reply.key, reply.certificate))
    channels.learned.for_service = found


def rules_out_plain_text() -> bool:
    """True if this process' settings let it join the cluster of its token only with TLS."""
    has_settings = Tls.current() is not None and _tls_settings_apply(StateDir.current().get(TOKEN))
    return has_settings or bool(asked_for())


def _introduce(
    address: str, token: str, timeout_s: float, for_service: bool = False
) -> Credentials | None:
    """Return how the cluster's servers are checked, or None if this process' settings say that."""
    if _has_settings_for(address, token):
        return None
    try:
        pem, name = presented_certificate(address, timeout_s)
    except TimeoutError:
        raise timeout_error(address) from None
    except ssl.SSLCertVerificationError as error:
        problem = f"the certificate at {address} cannot be used: {error.verify_message}"
        raise TlsError(problem) from None
    except (OSError, ValueError, OverflowError) as error:
        # No network lies between, so a caller may go on and wait for a server that is not there.
        # A service may not, as it keeps the answer, and that server may come to have TLS.
        must_ask = asked_for() or (for_service and isinstance(error, ConnectionRefusedError))
        if is_loopback(address.rpartition(":")[0]) and not must_ask:
            channels.learned.addresses.discard(address)
            return Credentials()
        pem, name = b"", ""
    channels.learned.addresses.add(address)
    return _ask(address, token, Credentials(pem, name), timeout_s)


def _has_settings_for(address: str, token: str) -> bool:
    """True if the environment has TLS settings, or the state directory is this cluster's."""
    state_dir = StateDir.current()
    if Tls.current() is None:
        is_own = state_dir.stored(ADDRESS) == address and state_dir.stored(TOKEN) == token
        return is_own and not asked_for()
    return _tls_settings_apply(token)


def _tls_settings_apply(token: str | None) -> bool:
    """True unless this process' TLS settings are those of another cluster's state directory."""
    return Tls.is_in_environment() or StateDir.current().stored(TOKEN) in (None, token)


def _ask(address: str, token: str, unchecked: Credentials, timeout_s: float) -> Credentials:
    """Ask a server that is not yet trusted, and return its answer if the token has signed it."""
    channels.token_metadata(token)  # Raises if the token is not usable.
    nonce = os.urandom(_NONCE_BYTES)
    request = messages.IntroduceRequest(nonce=nonce, signature=_sign(token, b"request", nonce))
    with unchecked.open(address) as channel:
        try:
            reply = IntroductionStub(channel).Introduce(request, timeout=timeout_s)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise refused_token(address) from None
            if error.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
                raise to_cluster_error(error, address) from None
            # Callers try again, as an upgrade may be about to replace that server.
            raise Unavailable(
                f"the server at {address} is an earlier release of Roost, or is not Roost"
            ) from None
    if not hmac.compare_digest(reply.signature, _sign_reply(token, nonce, reply.roots, reply.name)):
        raise TlsError(f"the server at {address} cannot prove that it has the cluster's token")
    if asked_for() and not reply.roots:
        raise TlsError(f"{USE_TLS_VARIABLE} is 1, but the cluster at {address} has no TLS")
    return Credentials(reply.roots, reply.name)


def _sign_reply(token: str, nonce: bytes, roots: bytes, name: str) -> bytes:
    return _sign(token, b"reply", nonce, roots, name.encode())


def _sign(token: str, *parts: bytes) -> bytes:
    # Each part is hashed alone, so that no bytes can move from one to the next.
    message = b"".join(hashlib.sha256(part).digest() for part in (b"introduction", *parts))
    return hmac.digest(token.encode(), message, "sha256")


class Introducer(IntroductionServicer):
    """Answers the calls above, for a server that has these credentials."""

    def __init__(self, token: str, credentials: Credentials) -> None:
        self._token, self._credentials = token, credentials

    async def Introduce(
        self, request: messages.IntroduceRequest, context: Any
    ) -> messages.IntroduceResponse:
        # A stranger gets no signature, with which to test guesses of the token. Nor is a long nonce
        # hashed whole, which would hold up the server.
        nonce = request.nonce[:_NONCE_BYTES]
        expected = _sign(self._token, b"request", nonce)
        if not hmac.compare_digest(request.signature, expected):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, WRONG_TOKEN)
        roots, name = certificates_in(self._credentials.roots), self._credentials.name
        signature = _sign_reply(self._token, nonce, roots, name)
        return messages.IntroduceResponse(roots=roots, name=name, signature=signature)

    async def GetCertificate(
        self, request: messages.GetCertificateRequest, context: Any
    ) -> messages.GetCertificateResponse:
        key, certificate = self._credentials.key_and_cert or (b"", b"")
        return messages.GetCertificateResponse(key=key, certificate=certificate)
