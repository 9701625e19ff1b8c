"""One run of `verify`, which leaves nothing behind however it ends."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvloop

from proxy.config.loader import Traced
from proxy.errors import SetupError
from proxy.onboarding.cures import Cures
from proxy.onboarding.findings import Case, Evidence, SampleRefused
from proxy.onboarding.samples import Sample
from proxy.onboarding.stages import own_database, staged
from proxy.onboarding.trials import Trials, patience_s


class Interrupted(SetupError):
    exit_status = 130


class Verification:
    def __init__(self, traced: Traced, sample: Sample, credential: tuple[str, str] | None) -> None:
        self._settings, self._sample, self._credential = traced.settings, sample, credential
        self._cures = Cures(traced, sample)
        self._is_interrupted = False
        self._playing: asyncio.Task[None] | None = None

    def run(self, on_case: Callable[[Case], None]) -> Evidence:
        """Raises SetupError."""
        evidence = Evidence()
        with self._noting_signals(), own_database() as url:
            uvloop.run(self._stage(url, evidence, on_case))
        if self._is_interrupted:
            raise Interrupted("Stopped. Payments that had been sent may have been made.")
        return evidence

    async def _stage(self, url: str, evidence: Evidence, on_case: Callable[[Case], None]) -> None:
        async def play(trials: Trials) -> None:
            try:
                async for case in trials.cases(self._credential):
                    evidence.cases.append(case)
                    on_case(case)
            except SampleRefused as refusal:
                evidence.refusal = refusal.advice

        async with staged(self._settings, url, patience_s(self._cures)) as stage:
            trials = Trials(stage, self._settings, self._sample, self._cures)
            self._playing = asyncio.create_task(play(trials))
            if self._is_interrupted:
                self._playing.cancel()
            with suppress(asyncio.CancelledError):
                await self._playing

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """A signal stops only the cases, so that none can cut the clean-up short."""

        def note(*_: object) -> None:
            self._is_interrupted = True
            if (task := self._playing) and not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
