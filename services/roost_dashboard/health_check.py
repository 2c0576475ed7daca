"""`python -m roost_dashboard.health_check PORT`: the health check of a dashboard's container.

A container engine's own HTTP probe counts a 401 as a failure, and every route answers 401 to a
request with no key. So this check expects the 401. It passes while the cluster is away, as the page
must then stay up to say so.
"""

import ssl
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from roost.state_dir.folder import LOOPBACK, TLS_CERT, StateDir

_TIMEOUT_S = 4.0


def _connection(port: int) -> HTTPConnection:
    if not StateDir.current().get(TLS_CERT):
        return HTTPConnection(LOOPBACK, port, _TIMEOUT_S)
    # No secret is sent, so the server need not be trusted.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(LOOPBACK, port, timeout=_TIMEOUT_S, context=context)


def main() -> None:
    if len(sys.argv) != 2 or not sys.argv[1].isdecimal():
        sys.exit("usage: python -m roost_dashboard.health_check PORT")
    port = int(sys.argv[1])
    connection = _connection(port)
    try:
        connection.request("HEAD", "/")
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        sys.exit(f"error: no dashboard answers on port {port}: {error}")
    if status != HTTPStatus.UNAUTHORIZED:
        sys.exit(f"error: what answers on port {port} is not a dashboard: it gave {status}")


if __name__ == "__main__":
    main()
