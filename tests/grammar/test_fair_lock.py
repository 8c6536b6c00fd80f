import asyncio
import random

from actors.grammar.fair_lock import FairLock


class Simulation:
    """Lock owners advance a fake clock, so no test depends on real time."""

    def __init__(self):
        self.now = 0.0
        self.lock = FairLock(lambda: self.now)
        self.tasks = []
        self.grants = []  # (tenant, arrival number)
        self.owner_count = 0

    def submit(self, tenant, duration=1.0):
        self.tasks.append(asyncio.create_task(self._run_critical_section(tenant, len(self.tasks), duration)))

    async def wait_for_grants(self, grant_count):
        while len(self.grants) < grant_count:
            await asyncio.sleep(0)

    async def _run_critical_section(self, tenant, arrival_number, duration):
        async with self.lock.acquire(tenant, arrival_number):
            assert self.owner_count == 0
            self.owner_count += 1
            self.grants.append((tenant, arrival_number))
            try:
                await asyncio.sleep(0)
                self.now += duration
            finally:
                self.owner_count -= 1


def run_simulation(run_workload):
    simulation = Simulation()
    asyncio.run(asyncio.wait_for(run_workload(simulation), 60))
    return simulation


def test_fair_lock_divides_time_and_not_grants_equally():
    async def run_workload(simulation):
        for tenant, duration in [("slow", 4.0), ("quick", 1.0)]:
            for _ in range(40):
                simulation.submit(tenant, duration)
        await asyncio.gather(*simulation.tasks)

    tenants = [tenant for tenant, _ in run_simulation(run_workload).grants]
    assert tenants[:25].count("slow") == 5


def test_fair_lock_alternates_between_single_tenants_oldest_and_newest_waiter():
    async def run_workload(simulation):
        for _ in range(6):
            simulation.submit("")
        await asyncio.gather(*simulation.tasks)

    assert [arrival_number for _, arrival_number in run_simulation(run_workload).grants] == [0, 5, 1, 4, 2, 3]


def test_fair_lock_gives_a_late_tenant_its_share_and_no_credit():
    async def run_workload(simulation):
        for _ in range(40):
            simulation.submit("early")
        await simulation.wait_for_grants(20)
        for _ in range(20):
            simulation.submit("late")
        await asyncio.gather(*simulation.tasks)

    tenants = [tenant for tenant, _ in run_simulation(run_workload).grants]
    assert "late" in tenants[20:22]
    assert 4 <= tenants[20:30].count("late") <= 6


def test_fair_lock_survives_cancellation_at_any_point():
    rng = random.Random(0)

    async def run_workload(simulation):
        for _ in range(500):
            simulation.submit(rng.choice("abc"), rng.random())
            for _ in range(rng.randrange(5)):
                await asyncio.sleep(0)
            rng.choice(simulation.tasks[-6:]).cancel()
        simulation.submit("last")
        results = await asyncio.gather(*simulation.tasks, return_exceptions=True)
        assert {type(result) for result in results} == {type(None), asyncio.CancelledError}

    assert ("last", 500) in run_simulation(run_workload).grants
