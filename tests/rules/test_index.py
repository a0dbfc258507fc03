from hypothesis import given
from hypothesis import strategies as st

from accelshard.rules import labels
from accelshard.rules.index import LabelIndex

packages = st.sampled_from(["", "a", "a/b", "ab"])
known = st.builds(
    "{}//{}:{}".format,
    st.sampled_from(["", "@@m+", "@@m~", "@@n+"]),
    packages,
    st.text("ab/", min_size=1, max_size=4),
)
endings = st.text("ab*?", min_size=1, max_size=4).map(":{}".format) | st.just(":all")
paths = st.builds("{}{}".format, packages, endings) | st.sampled_from(["...", "a/...", "a/b"])
patterns = st.builds("{}//{}".format, st.sampled_from(["", "@m"]), paths)


@given(st.sets(known, max_size=40), st.lists(patterns, max_size=10))
def test_the_index_finds_what_the_wrapper_would_match(every_label, some_patterns):
    index = LabelIndex(every_label)
    for pattern in some_patterns:
        matching = [label for label in every_label if labels.matches(pattern, label)]
        assert sorted(index.matching(pattern)) == sorted(matching)
