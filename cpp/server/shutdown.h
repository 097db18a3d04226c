// Makes SIGTERM and SIGINT always end llama-server, once it has written its store.
//
// Stock's handler locks the task queue, and so hangs if the signal interrupts the thread that holds that lock. Stock
// also loses a signal that comes just before the main loop starts, and after the loop it waits for as long as clients
// stay. So a thread of ours acts on the signal instead. shutdown.cpp is compiled into llama-server.
#pragma once

#include <functional>

namespace ggml_paged {

// Starts the thread that acts on signals, unless it is already running.
void take_over_signals();

// Stock's signal handler calls this function, and must then return if the result is true. `stop` ends the main loop.
bool defer_signal(int signal, const std::function<void(int)> & stop);

// Call this when the main loop has ended. `finish` answers the clients and writes the store.
void after_main_loop(const std::function<void()> & finish);

// True if signals were taken over and the main loop has ended, so that no task will get a result any more.
bool has_stopped();

} // namespace ggml_paged
