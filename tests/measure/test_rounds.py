import numpy as np
import pytest

from graphpdl.measure import rounds


def test_the_modes_take_turns_to_go_first():
    assert rounds.Schedule(3, 5).flags() == [False, True, True, False, False, True]


@pytest.mark.parametrize("seconds_each", [1e-6, 2e-4, 1e-3, 3e-3, 1e-2])
def test_a_schedule_is_balanced_and_takes_under_a_second(seconds_each):
    plan = rounds.schedule(seconds_each)
    assert len(plan.flags()) * (plan.replays + 1) * seconds_each < 1
    assert plan.rounds % 2 == 0


def test_a_slow_step_still_gets_enough_rounds_for_an_interval():
    assert 2 * 0.5 ** rounds.schedule(10.0).rounds <= 0.05


def test_a_summary_covers_the_replays_of_all_rounds():
    summary = rounds.summarise([range(51, 101), range(51)])
    assert summary == rounds.Summary(median_us=50, p99_us=99, spread_us=50, replays=101)


@pytest.mark.parametrize(("count", "interval"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15))])
def test_the_interval_has_the_ranks_of_the_sign_test(count, interval):
    slow = [[ratio] for ratio in range(count, 0, -1)]
    assert rounds.speedup(slow, [[1]] * count) == ((count + 1) / 2, interval)


def test_drift_and_a_wild_round_leave_the_speedup_alone():
    fast = [[100.0 + 10 * index] * 3 for index in range(20)]
    slow = [[1.25 * time for time in times] for times in fast]
    slow[7] = [1e6] * 3
    assert rounds.speedup(slow, fast) == (1.25, (1.25, 1.25))


def test_the_interval_holds_the_true_speedup_about_as_often_as_it_claims():
    random, hits = np.random.default_rng(0), 0
    for _ in range(500):
        slow, fast = random.lognormal(0, 0.05, (2, 20, 1)) * random.lognormal(0, 0.02, (2, 20, 5))
        _, (low, high) = rounds.speedup(1.1 * slow, fast)
        hits += low <= 1.1 <= high
    assert 0.93 < hits / 500 < 0.99
