"""The events that the output parser emits, and that each API serializes."""

import itertools
import operator
from typing import Literal

EventType = Literal["reasoning", "content", "call", "arguments"]
# A "call" event starts a tool call and carries its name. The "arguments" events after it concatenate to its JSON.
Event = tuple[EventType, str]


def merge_events(events: list[Event]) -> list[Event]:
    """Concatenate consecutive events of the same type, except "call" events."""
    merged_events: list[Event] = []
    for event_type, group in itertools.groupby(events, operator.itemgetter(0)):
        if event_type == "call":
            merged_events += group
        else:
            merged_events.append((event_type, "".join([text for _, text in group])))
    return merged_events
