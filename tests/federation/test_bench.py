import pytest

from fedsketch.federation.bench import Bench


@pytest.mark.parametrize(("quorum", "sunk"), [(3, [0, 1, 6, 15]), (4, list(range(20)))])
def test_a_client_that_always_fails_sinks_few_sums_unless_the_quorum_needs_it(quorum, sunk):
    bench, lost = Bench(quorum), []
    for number in range(20):
        if 2 in bench.next_cohort(dict.fromkeys(range(4))):
            bench.note_failures([2])
            lost.append(number)
    assert lost == sunk
