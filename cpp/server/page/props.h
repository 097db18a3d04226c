// Adds our version, and the figures of the page, to the answer of GET /props. Unlike /metrics, that route does not wait
// for the main loop, and resets none of stock's gauges.
#pragma once

#include "cpp/server/page/activity.h"

namespace ggml_paged {

// Returns the server's one Activity, which lasts while the model sleeps.
Activity & server_activity();

} // namespace ggml_paged
