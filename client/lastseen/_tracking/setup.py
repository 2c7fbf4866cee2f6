"""What a tracker asks of its model: the settings and pins that it names, and the claim that protects them."""

import contextlib
from collections.abc import Mapping

from lastseen._connection.model import RemoteModel, overlaid
from lastseen._connection.retry import RETRY_SECONDS, Deadline, retry
from lastseen._tracking.ownership import Identity, Ownership
from lastseen._tracking.reader import as_ids
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput, UnknownModel
from lastseen_core.protocol.models import CREATE, Description, SettingsChange, settings_in
from lastseen_core.settings import FIXED, Settings, parse_settings, with_order
from lastseen_core.wire import Document


class ModelSetup:
    """One tracker's settings, pins and claim. Rank 0 acts on them for all."""

    def __init__(self, remote: RemoteModel, named: Document, identity: Identity) -> None:
        self.named = named
        """The settings that the tracker was given, with `None` for those that it turns off."""
        self.pins: dict[str, set[int]] = {}
        self.ownership = Ownership(remote.transport, identity)
        self._remote = remote
        self._found_empty: str | None = None
        """The model's uid, if it was empty when this tracker opened it."""

    def open(self, *, reset: bool) -> Description:
        """Create or join the model. A reset, or settings that differ from the model's, need the claim first."""
        remote = self._remote
        try:
            if reset:
                with contextlib.suppress(UnknownModel):
                    self.claim(RETRY_SECONDS)
                description = remote.configure(self.named, reset=True)
                self.claim(RETRY_SECONDS)
            else:
                description = remote.update(remote.call(CREATE, SettingsChange(settings=overlaid({}, self.named))))
                wanted = self._wanted()
                if not wanted.means_the_same_as(remote.settings):
                    self.claim(RETRY_SECONDS)
                if wanted.dump() != remote.settings.dump():
                    description = remote.configure(self.named)
        except BaseException:
            self.ownership.release()
            raise
        self._found_empty = description["uid"] if _is_empty(description) else None
        return description

    def _wanted(self) -> Settings:
        """The model's settings under those that were named."""
        stored = self._remote.settings
        try:
            return stored.replaced(overlaid(stored.dump(), self.named))
        except InvalidInput as error:
            raise InvalidInput(
                f'{error}. Model {self._remote.name!r} exists already, with unit="{stored.unit}", and keeps the '
                "settings that you do not name; use another name, or give them with reset=True, which empties it"
            ) from None

    def claim(self, seconds: float) -> None:
        deadline = Deadline(seconds)
        retry(lambda _: self.ownership.claim(deadline), seconds)

    def configure(self, settings: Document) -> None:
        self._remote.configure(settings)
        self.named = {key: value for key, value in self.named.items() if key not in settings} | settings

    def follow(self, identity: Identity) -> None:
        """Take rank 0's identity, once a process group has started."""
        if identity != self.ownership.identity:
            self.ownership.release()
            self.ownership = Ownership(self._remote.transport, identity)

    def adopt(self, description: Description, uid: str, settings: Document, pins: Mapping[str, Array]) -> None:
        """Give a new model the settings and pins of a checkpoint from the model `uid`, but for those named here."""
        remote, current = self._remote, settings_in(description)
        empty = _is_empty(description)
        new = (
            description["uid"] != uid
            and not description["round"]
            and (empty or description["uid"] == self._found_empty)
        )
        if description["unit"] != settings["unit"] and not (new and empty and self.named.get("unit") is None):
            raise InvalidInput(
                f"the checkpoint's times are in {settings['unit']!r}, but model {remote.name!r} has the unit "
                f"{description['unit']!r}; load it into a model with the same unit, or a new one"
            )
        if not new:
            return
        if current.get("order") == "auto":  # every new model says so
            del current["order"]
        wanted = overlaid(overlaid(with_order(settings), current), self.named) | {"unit": settings["unit"]}
        if not empty:
            wanted["partitions"] = remote.settings.partitions
        parsed = parse_settings(wanted)
        reset = any(vars(parsed)[field] != vars(remote.settings)[field] for field in FIXED)
        remote.configure(parsed.dump(), reset=reset)
        for table, ids in [*pins.items(), *((table, as_ids(list(ids))) for table, ids in self.pins.items() if reset)]:
            remote.pin(table, ids)


def _is_empty(description: Description) -> bool:
    return description["clock"] is None and not any(description["sizes"].values())
