"""The plain step's ops run together here. The server checks blocks and tokens as it goes."""

from unittests.support.places import PlaceCase
from unittests.support.serving import DeviceScheduled, HostScheduled, draw_requests


class TestPlainStep(PlaceCase):
    cards = ()

    def serve(self, scheduler, slots, steps):
        server = scheduler(self, slots, draw_requests(self.rng, 150))
        for _ in range(steps):
            server.step()
        self.assertGreater(len(server.finished), slots * steps // 100)
        self.assertGreater(server.parks, slots * steps // 1000)

    def test_device_scheduler_for_long(self):
        self.serve(DeviceScheduled, slots=16, steps=2000)

    def test_device_scheduler_with_many_slots(self):
        self.serve(DeviceScheduled, slots=2048, steps=120)

    def test_host_scheduler_for_long(self):
        self.serve(HostScheduled, slots=16, steps=2000)

    def test_host_scheduler_with_many_slots(self):
        self.serve(HostScheduled, slots=2048, steps=120)
