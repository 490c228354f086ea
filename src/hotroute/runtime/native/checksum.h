#ifndef HOTROUTE_CHECKSUM_H
#define HOTROUTE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* ZIP's CRC-32 of `data`, after bytes whose checksum was `before`. That of no bytes is 0. */
uint32_t checksum(uint32_t before, const void *data, size_t bytes);

#endif
