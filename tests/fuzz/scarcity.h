// Injects allocation failures. Link scarcity.cpp, which replaces operator new.
#pragma once

// While a Scarcity object lives, `successes` allocations succeed and the next fails. If `lasting` is set, all later
// allocations fail too. If `successes` is -1, no allocation fails.
struct Scarcity {
    explicit Scarcity(int successes, bool lasting = false);
    Scarcity(const Scarcity &) = delete;
    Scarcity & operator=(const Scarcity &) = delete;
    ~Scarcity();
};
