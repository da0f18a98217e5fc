from types import SimpleNamespace

from quantgate.engines.devices import Devices
from quantgate.plugin.parallel.scheduler import Unit, VariantScheduling


class Node:
    shutting_down = False

    def __init__(self, number):
        self.gateway = SimpleNamespace(spec="popen", id=f"gw{number}")
        self.given = []

    def send_runtest_some(self, tests):
        self.given += tests

    def shutdown(self):
        self.shutting_down = True


def started(servers, *nodes):
    units = [Unit(str(n), [n], 0, True, urls) for n, urls in enumerate(servers)]
    scheduler = VariantScheduling(2, units, lambda _: dict.fromkeys(nodes, Devices("h", (), (0,))))
    for node in nodes:
        join(scheduler, node, len(units))
    scheduler.schedule()
    return scheduler


def join(scheduler, node, count):
    scheduler.add_node(node)
    scheduler.add_node_collection(node, [str(n) for n in range(count)])


def test_a_reference_put_back_by_a_crash_never_queues_behind_its_variant():
    first, second, replacement = Node(0), Node(1), Node(2)
    scheduler = started([[]] * 4, first, second)
    assert scheduler.remove_node(first) == "0"
    scheduler.mark_test_complete(second, 1)
    join(scheduler, replacement, 4)
    scheduler.schedule()
    assert (second.given, replacement.given) == ([1, 3], [2])


def test_variants_on_one_server_take_turns_on_one_worker():
    first, second = Node(0), Node(1)
    started([["a"], ["a"], ["b"]], first, second)
    assert (first.given, second.given) == ([0, 1], [2])


def test_who_gets_what_does_not_depend_on_who_started_first():
    first, second = Node(9), Node(10)
    started([[]] * 2, second, first)
    assert (first.given, second.given) == ([0], [1])
