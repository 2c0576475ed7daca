"""Says which part of a node gets each message from another raylet, and what a node's death does.

`node` builds the table once, and `Peers` dispatches by it. No part registers a handler of its own.
What a driver or worker sends is routed by its `Client` instead.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, get_args

from roost import protocol as p
from roost_raylet.background import called_back
from roost_raylet.clients.client import HomeParts
from roost_raylet.clients.drivers import Drivers
from roost_raylet.environments.preparation import Environments
from roost_raylet.handler_faults import HandlerFaults
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.host.leases import Host
from roost_raylet.leaving.transfer_receiver import TransferReceiver
from roost_raylet.links.peers import Peers, RoutingTable
from roost_raylet.objects.lending import Lending
from roost_raylet.reasons.locating import WaitLocator


def routing_table(
    peers: Peers,
    home: HomeParts,
    host: Host,
    drivers: Drivers,
    environments: Environments,
    receiver: TransferReceiver,
    locator: WaitLocator,
    withdrawals: Withdrawals,
) -> RoutingTable:
    """Return the routing table of one node."""
    tasks, objects, blobs = home.tasks, home.objects, home.blobs
    lending = Lending(peers, objects, home.reporter, home.background)
    return RoutingTable(
        handlers={
            # To the host of a grant.
            p.Push: host.on_push,
            p.Interrupt: host.on_interrupt,
            p.ScriptModules: environments.on_script_modules,
            # To the home of a task.
            p.Done: tasks.on_done,
            p.GrantLost: tasks.on_lost,
            p.Yielded: tasks.on_yielded,
            p.Cancel: lambda _, cancel: tasks.cancel(cancel),
            p.TasksReturned: home.backlogs.on_returned,
            # To the home of a job.
            p.Output: drivers.on_output,
            p.ShowReason: drivers.on_show_reason,
            p.RequestScriptModules: drivers.on_script_modules_requested,
            p.KvCopy: home.kv.on_copy,
            # Between an object's owner and its borrowers.
            p.Borrow: lending.on_borrow,
            p.Unborrow: lending.on_unborrow,
            p.RequestValue: lending.on_value_requested,
            p.Ready: objects.on_ready,
            p.ValuesLost: home.losses.on_values_lost,
            p.FreeValue: lambda _, free: home.object_questions.freeing.free([free.id]),
            p.Moved: lending.on_moved,
            p.Pinned: objects.pins.on_pinned,
            p.Unpin: lambda _, unpin: objects.pins.unpin(unpin.number),
            # Between a blob's owner and the nodes that store it.
            p.BlobCopied: blobs.tracker.on_copied,
            p.CheckCopy: blobs.tracker.on_check_copy,
            p.CopyLost: blobs.tracker.on_copy_lost,
            p.MakePrimaryCopy: lambda _, keep: blobs.make_primary(keep.blob),
            p.DropCopy: lambda _, drop: blobs.drop(drop.blob),
        },
        answerers={
            p.ForceCancel: _awaited(tasks.force_cancel),
            p.AwaitStreamCapacity: _awaited(tasks.await_stream_capacity),
            p.FindWithdrawal: _awaited(withdrawals.find),
            p.FindCopies: _awaited(blobs.tracker.find_copies),
            p.MeasureBlob: blobs.measure,
            p.DescribeObjects: home.object_questions.describe,
            p.MeasureSpill: home.object_questions.measure_spill,
            p.TakePrimaryCopy: blobs.take_primary_copy,
            p.DescribeRole: receiver.describe_role,
            p.TakeOwnership: receiver.take_ownership,
            p.ConfirmMoves: receiver.confirm_moves,
            p.FindOwner: _awaited(objects.owners.find_owner),
            p.GetProgress: host.answer_progress,
            p.LocateObject: locator.answer,
            p.LocateActor: locator.answer,
            p.TraceObjects: home.worker_waits.answer,
            **dict.fromkeys(get_args(p.KvQuestion), home.kv.answer),
            p.ListKvCopies: home.kv.list_copies,
        },
        death_steps=(
            # First take over the dead node's objects of which this node has a copy, and begin to
            # look for the owners of the rest. Every later step removes references, and must know
            # who is to free an object.
            objects.owners.on_death,
            # Then correct where the copies are, so that whoever a later step wakes or frees is not
            # sent to the dead node.
            blobs.tracker.on_death,
            # Then remove the references that it had here, which may free objects and their copies.
            lending.on_death,
            # Only then retry or fail the work that was pushed there. A retry is pushed at once,
            # and pins its references at their present owners.
            home.backlogs.on_death,
            home.actor_calls.on_death,
            # This depends on no other step.
            environments.on_death,
        ),
        on_fault=HandlerFaults(peers, objects, tasks).fail_dependents,
    )


def _awaited(
    answer: Callable[[Any, Callable[[p.Answer], None]], None],
) -> Callable[[Any], Awaitable[p.Answer]]:
    """Return an answerer for a state machine's method, which takes a question and a callback."""
    return lambda question: called_back(partial(answer, question))
