"""A trouble of a random kind, with random numbers."""

from tests.support import trouble

KINDS = ["outage", "shard", "early", "calls", "items", "size", "brownout", "flapping"]


def draw(kind, random, seconds, size, sent_at):
    """A trouble that lasts for the first `seconds`, and its description."""
    limiter = random.choice(trouble.RATE_LIMITS)
    per = random.choice([0.5, 1, 3, 20])
    make, *numbers = {
        "outage": (trouble.outage, 0, seconds),
        "shard": (trouble.shard_down, random.randint(3, 30), seconds),
        "early": (trouble.early, random.randint(5, 60), random.uniform(0.5, 15), sent_at),
        "calls": (limiter, random.randint(2, 30), per),
        "items": (limiter, round(size * random.uniform(2, 12)), per, len),
        "size": (trouble.size_limit, random.randint(1, size)),
        "brownout": (trouble.brownout, random.uniform(0.1, 0.9), seconds, random.random()),
        "flapping": (trouble.flapping, random.uniform(1, 60), random.uniform(1, 60), seconds),
    }[kind]
    fails = make(*numbers)
    shown = ", ".join(f"{number:.3g}" for number in numbers if not callable(number))
    return lambda now, jobs: 0 <= now < seconds and fails(now, jobs), f"{make.__name__}({shown})"
