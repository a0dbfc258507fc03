#include <gtest/gtest.h>

static bool Names(const char* variable, const std::string& name) {
  return getenv(variable) && name == getenv(variable);
}

static void Perform(const std::string& name) {
  std::cout << "ran " << name << std::endl;
  if (Names("ABORT_IN", name)) abort();
  if (Names("FAIL_IN", name)) FAIL() << "Latin-1: caf\xe9";
}

#define CASE(suite, name) \
  TEST(suite, name) { Perform(#suite "." #name); }

CASE(SortingTest, Radix)
CASE(SortingTest, Merge)
CASE(ScanTest, Sum)
CASE(ScanTest, Max)
CASE(CopyTest, Peer)
