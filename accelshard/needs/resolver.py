"""From every layer that may state a need to the one that counts."""

from accelshard.needs.need import UNSTATED, Need


def resolve(
    *,
    option: Need = UNSTATED,
    variable: Need = UNSTATED,
    marker: Need = UNSTATED,
    file: Need = UNSTATED,
    tag: Need = UNSTATED,
    default: Need = UNSTATED,
) -> Need:
    """For each setting, the first layer that states it wins.

    `marker` is pytest's marker or Bazel's macro. `file` is the test's [[need]], and `default` the
    rest of the file. `tag` is what its tags imply, or the Bazel config that selected it by them.
    That is a guess, so it gives way further.
    """
    stated = option.over(variable).over(marker).over(file)
    if stated.gpus is not None or stated.states_memory:
        tag = tag.replace(exclusive=None)  # whole devices are only for tests that state no need
    if stated.is_mandatory and tag.gpus == 0:
        tag = tag.replace(gpus=None)  # a test that names hardware cannot pass on the CPU
    need = stated.over(tag).over(default)
    return need.replace(exclusive=need.exclusive or None)  # so that equal needs are equal
