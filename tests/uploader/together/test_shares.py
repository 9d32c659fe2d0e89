"""Any order of offers, replies, failures and delays."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_async_ckpt.uploader.together.shares import OWN, Shares


@settings(max_examples=200, deadline=None)
@given(st.integers(0, 30), st.integers(1, 4), st.integers(1, 8), st.randoms(use_true_random=True))
def test_each_part_counts_once_and_the_file_ends_whatever_the_helpers_do(count, helpers, concurrency, rng):
    parts = range(1, count + 1)
    shares, now = Shares(parts, helpers, concurrency), 0.0
    offered, requests, senders, counted = {}, [], {part: [] for part in parts}, {}

    def start():
        for node, part in shares.start(now):
            assert part not in counted and OWN not in senders[part]
            assert node == OWN or (part in offered[node] and not senders[part])
            senders[part].append(node)
            requests.append((node, part))
        assert max(Counter(node for node, _ in requests if node == OWN).values(), default=0) <= concurrency

    def finish(node, part):
        requests.remove((node, part))
        counts = shares.finish(node, part, now)
        assert counts == (senders[part][-1] == node), "only the node that was asked last counts"
        if counts:
            assert counted.setdefault(part, node) == node

    for _ in range(rng.randrange(60)):
        start()
        now += rng.choice((0, 0.1, 5))
        helper, event = rng.randint(1, helpers), rng.choice(("offer", "finish", "finish", "fail"))
        if event == "offer":
            offered[helper] = set() if helper in offered else {part for part in parts if rng.random() < 0.8}
            shares.offer(helper, offered[helper])
        elif requests and ((request := rng.choice(requests))[0] == OWN or event == "finish"):
            finish(*request)
        elif requests:
            requests.remove(request)
            shares.give_back(*request)
        assert shares.is_complete == (len(counted) == count)

    for _ in range(3 * count):  # from here on, no helper is heard of again
        start()
        for request in [request for request in requests if request[0] == OWN]:
            finish(*request)
        now += 1000
    assert shares.is_complete and sorted(counted) == list(parts)
    assert shares.contested == {part for part in parts if len(senders[part]) > 1}


@given(st.integers(32, 300), st.integers(1, 7))
@settings(max_examples=30, deadline=None)
def test_nodes_with_equal_links_send_nearly_equal_shares(count, helpers):
    shares, now, free_at, ends, sent = Shares(range(1, count + 1), helpers, 32), 0, Counter(), [], Counter()
    for helper in range(1, helpers + 1):
        shares.offer(helper, range(1, count + 1))
    while not shares.is_complete:
        for node, part in shares.start(now):
            free_at[node] = max(free_at[node], now) + 1
            ends.append((free_at[node], node, part))
            sent[node] += 1
        ends.sort(reverse=True)
        now, node, part = ends.pop()
        shares.finish(node, part, now)
    assert sent.total() == count and max(sent.values()) <= count / (helpers + 1) + 1


def test_a_node_that_nobody_can_help_uses_all_its_connections():
    shares = Shares(range(1, 41), helpers=3, concurrency=32)
    for helper in (1, 2, 3):
        shares.offer(helper, ())
    assert len(shares.start(0)) == 32
