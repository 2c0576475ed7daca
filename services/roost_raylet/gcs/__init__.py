"""How a raylet talks to the GCS.

`reporter` sends the node's reports through Redis. `waits` makes the calls that the GCS answers only
when something happens, and `callbacks` makes calls for the state machines. The notices that come
back are applied in `node`.
"""
