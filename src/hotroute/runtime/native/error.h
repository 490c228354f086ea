/* A failure is a status, and a message that belongs to the calling thread. */

#ifndef HOTROUTE_ERROR_H
#define HOTROUTE_ERROR_H

#include <inttypes.h>
#include <stdbool.h>

#include "include/hotroute/runtime.h"

enum { MESSAGE_BYTES = 2048 };

/* An argument may be the message that is being replaced. */
__attribute__((format(printf, 1, 2))) void set_message(const char *format, ...);

#define fail(status, ...) (set_message(__VA_ARGS__), (hotroute_status)(status))
#define invalid(...) fail(HOTROUTE_INVALID_ARGUMENT, __VA_ARGS__)
#define damaged(reason, ...) \
    fail(HOTROUTE_DAMAGED_PLAN, "The plan is damaged: " reason "; copy it again, or build it again", ##__VA_ARGS__)
#define no_memory() fail(HOTROUTE_OUT_OF_MEMORY, "The host is out of memory")

#define TRY(call)                          \
    do {                                   \
        hotroute_status failure_ = (call); \
        if (failure_) return failure_;     \
    } while (0)

#define REQUIRE(pointer)                                                      \
    do {                                                                      \
        if (!(pointer)) return invalid("%s: " #pointer " is null", __func__); \
    } while (0)

#endif
