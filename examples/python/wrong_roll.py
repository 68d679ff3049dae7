"""A roll that forgets that a token's successor may be on another rank."""

import seamcheck


@seamcheck.implements("roll", cp=2)
def local_roll(x):
    y = x.roll(-1, dims=1)
    y[:, -1:] = 0
    return y


print(seamcheck.run(local_roll, tier="smoke"))
