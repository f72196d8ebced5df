"""The question that a training loop asks at each step, in two requests from each worker.

It needs a counter. The coordination service has one from TensorFlow 2.21, but TensorFlow has no
Python call for it, so this module speaks the service's gRPC itself. The service's barrier is no
substitute: it logs a line at each use.
"""

from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import grpc  # type: ignore[import-untyped]
from google.protobuf import descriptor_pb2, message_factory, text_format

from relume import GroupError

_NEWS = 1 << 24
"""What a worker with news adds to a tally, beside the 1 that each adds. No job is so large."""
_CALLS_IN_A_FOLDER = 1000
_SECONDS_FOR_A_LAST_LOOK, _SECONDS_FOR_A_REPLY, _LONGEST_WAIT = 0.25, 10.0, 20 * 86400.0

# The shapes of the messages in coordination_service.proto, of which TensorFlow ships no module.
_MESSAGES = message_factory.GetMessages(
    [
        text_format.Parse(
            """
            name: "relume_tally.proto" syntax: "proto3"
            message_type { name: "Key"
                field { name: "key" number: 1 type: TYPE_STRING }
                field { name: "increment" number: 2 type: TYPE_INT64 } }
            message_type { name: "Entry"
                field { name: "key" number: 1 type: TYPE_STRING }
                field { name: "value" number: 2 type: TYPE_BYTES } }
            message_type { name: "WithEntry"
                field { name: "kv" number: 1 type: TYPE_MESSAGE type_name: "Entry" } }
            """,
            descriptor_pb2.FileDescriptorProto(),
        )
    ]
)
_Key, _WithEntry = _MESSAGES["Key"], _MESSAGES["WithEntry"]


class Tally:
    """Owns a connection to the service, and counts the calls of each tag that all have passed."""

    def __init__(self, address: str, size: int) -> None:
        self._channel, self._size = grpc.insecure_channel(address), size
        self._calls: Counter[str] = Counter()
        self._has_counters = True

    def all_quiet(self, tag: str, is_quiet: bool, timeout: float) -> bool:
        """Each worker adds to this call's tally. The last to come publishes it to the others."""
        if not self._has_counters:
            return False
        folder, call = divmod(self._calls[tag], _CALLS_IN_A_FOLDER)
        key, amount = f"{_folder(tag, folder)}/{call}", 1 if is_quiet else 1 + _NEWS
        patience = max(timeout, _SECONDS_FOR_A_REPLY)
        try:
            tally = self._add(key, amount, patience)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise service_lost(error.details()) from error
            self._has_counters = False
            return False
        # The service's host may leave as soon as it has the answer of its last step. With news it
        # stays for the round, and if it has died, the next call says so.
        with suppress(grpc.RpcError):
            if tally % _NEWS == self._size:
                self._publish(key, tally, patience)
                if folder and not call:
                    # All have come to this call, so none still reads an earlier one.
                    self._ask("DeleteKeyValue", _Key(key=_folder(tag, folder - 1)), patience)
            elif final := self._published(key, timeout) or self._withdraw(key, amount):
                tally = final
            else:
                return False
        self._calls[tag] += 1
        return tally < _NEWS

    def _add(self, key: str, amount: int, timeout: float) -> int:
        return int(self._ask("IncrementKeyValue", _Key(key=key, increment=amount), timeout))

    def _publish(self, key: str, tally: int, timeout: float) -> None:
        entry = {"key": f"{key}/final", "value": b"%d" % tally}
        self._ask("InsertKeyValue", _WithEntry(kv=entry), timeout)

    def _published(self, key: str, timeout: float) -> int | None:
        try:
            return int(self._ask("GetKeyValue", _Key(key=f"{key}/final"), timeout))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            return None

    def _withdraw(self, key: str, amount: int) -> int | None:
        """Leave the call open for a later try, unless the last worker has come meanwhile."""
        with suppress(grpc.RpcError):
            self._add(key, -amount, _SECONDS_FOR_A_REPLY)
            return self._published(key, _SECONDS_FOR_A_LAST_LOOK)
        return None

    def _ask(self, method: str, request: Any, timeout: float) -> bytes:
        send = self._channel.unary_unary(f"/tensorflow.CoordinationService/{method}")
        reply = send(request.SerializeToString(), timeout=min(timeout, _LONGEST_WAIT))
        return bytes(_WithEntry.FromString(reply).kv.value)


def service_lost(reason: str) -> GroupError:
    return GroupError(
        "the job's coordination service, which rank 0 hosts, is lost: a worker has probably "
        f"died. Restart the job ({reason})"
    )


def _folder(tag: str, number: int) -> str:
    """Give a folder of the store, which one request deletes with all that is in it."""
    return f"relume/tallies/{quote(tag, safe='')}/{number}"
