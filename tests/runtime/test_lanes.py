import threading

from skerry_worker.runtime.comm.lanes import IN_FLIGHT, ThreadLane


def test_a_lane_starts_only_so_many_tasks_before_the_first_has_ended():
    lane, order, full = ThreadLane("test"), [], threading.Event()

    def task(number):
        order.append(f"start {number}")
        if number == IN_FLIGHT - 1:
            full.set()
        return lambda: full.wait(20) and order.append(f"end {number}")

    for ticket in [lane.submit(lambda n=n: task(n)) for n in range(IN_FLIGHT + 1)]:
        ticket.wait()
    assert order.index(f"start {IN_FLIGHT - 1}") < order.index("end 0")
    assert order.index("end 0") < order.index(f"start {IN_FLIGHT}")
