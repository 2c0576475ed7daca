"""Internal: the raylet, which runs workers, stores objects and is home to drivers.

A raylet plays three parts. It is the *home* of the processes attached to it, and queues their tasks
(`clients`, `home`). It is the *host* of the leases granted on its node (`host`, `environments`,
`processes`). And it is the *owner* of what its processes create (`objects`, `leaving`). `reasons`
finds why work waits, `links` and `gcs` carry messages, `logs` keeps output, and `machine` knows
the hardware.

Start reading at `node`, which joins the parts. All of them run on one event loop.
"""
