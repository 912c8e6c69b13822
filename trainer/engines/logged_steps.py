"""The steps inside an epoch at which the loss is logged."""

# Each pair is a last step, and how many steps apart the points are up to it. The spacing depends on nothing else,
# so a resumed or lengthened run logs the same steps.
_STRIDES = ((20, 1), (100, 5), (500, 20), (2000, 50), (20_000, 100), (200_000, 250))
_MAX_STRIDE = 1000
SHORT_EPOCH = 10  # With epochs of at most this many steps, the line that is logged at each one's end is enough.


def next_logged_step(step: int) -> int:
    stride = next((stride for last, stride in _STRIDES if step < last), _MAX_STRIDE)
    return step + stride - step % stride


def previous_logged_step(step: int) -> int:
    """Returns the last of them before `step`, or 0.

    >>> previous_logged_step(1), previous_logged_step(25), previous_logged_step(26), previous_logged_step(2001)
    (0, 20, 25, 2000)
    """
    step -= 1
    return step - step % next((stride for last, stride in _STRIDES if step < last), _MAX_STRIDE)
