"""Why a raylet kills an actor. The GCS passes these words on to the host, which acts on them."""

KILLED = "it was killed by kill()"
RESTARTED = "it was killed by kill(no_restart=False)"
UNWANTED = "no handle to it was left"
