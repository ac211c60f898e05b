#pragma once

#include <set>
#include <string>

#include "plan/checker_ordering.h"
#include "plan/checker_subject.h"

// The checker's stages, in the order in which they run. Each relies on those before it.
namespace accl::plan::checker {

// What can be told from each step alone: its references, its engine and its peer.
void check_form(const Subject& subject);

// That of any two steps that touch the same memory, one writing, one ends before the other begins.
void check_races(const Subject& subject, const Ordering& ordering);

// That outputs end up right. Returns the orders of their sums.
std::set<std::string> check_contents(const Subject& subject, const Ordering& ordering);

}  // namespace accl::plan::checker
