#include <gtest/gtest.h>

#define CASE(suite, name) \
  TEST(suite, name) { std::cout << "ran " #suite "." #name << std::endl; }

CASE(SortingTest, Radix)
CASE(SortingTest, Merge)
CASE(ScanTest, Sum)
CASE(ScanTest, Max)
CASE(CopyTest, Peer)
