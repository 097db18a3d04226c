// The parts of the fuzz target in calls.cpp. Each part makes valid and invalid calls until the input is exhausted.
#pragma once

#include "world.h"

void call_cache(World & world);
void call_scheduler(World & world);
void call_plan(World & world);

// Makes one call that concerns swapping, or turns failing copies on or off.
void call_swap(World & world);
