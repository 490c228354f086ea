/* Every weight passes through here when a plan loads, so its speed is the speed of loading. */

#include "checksum.h"

#include <pthread.h>
#include <string.h>

#define POLYNOMIAL 0xEDB88320u

/* tables[n][b] is the remainder of the byte b followed by n zero bytes. */
static uint32_t tables[8][256];

static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 64; bit++) {
            state = state >> 1 ^ (state & 1 ? POLYNOMIAL : 0);
            if (bit % 8 == 7) tables[bit / 8][byte] = state;
        }
    }
}

static uint32_t by_tables(uint32_t state, const unsigned char *data, size_t bytes) {
    for (; bytes >= 8; data += 8, bytes -= 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        word ^= state;
        state = 0;
#pragma GCC unroll 8
        for (int place = 0; place < 8; place++) state ^= tables[7 - place][word >> 8 * place & 255];
    }
    while (bytes--) state = state >> 8 ^ tables[0][(state ^ *data++) & 255];
    return state;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Carry-less multiplication folds each 64-byte block onto the next, which keeps the remainder. The factors are x^480
   and x^544 modulo the polynomial, bit-reflected. */
__attribute__((target("pclmul"))) static uint32_t by_folding(uint32_t state, const __m128i_u *data, size_t blocks) {
    const __m128i factors = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
    __m128i lanes[4];
    memcpy(lanes, (const void *)data, sizeof lanes);
    lanes[0] ^= _mm_cvtsi32_si128((int)state);
    for (size_t block = 1; block < blocks; block++)
#pragma GCC unroll 4
        for (int lane = 0; lane < 4; lane++)
            lanes[lane] = _mm_clmulepi64_si128(lanes[lane], factors, 0x00) ^
                          _mm_clmulepi64_si128(lanes[lane], factors, 0x11) ^ _mm_loadu_si128(data + 4 * block + lane);
    return by_tables(0, (const unsigned char *)lanes, sizeof lanes);
}
#endif

uint32_t checksum(uint32_t before, const void *data, size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    uint32_t state = ~before;
    size_t folded = 0;
#ifdef __x86_64__
    if (bytes >= 64 && __builtin_cpu_supports("pclmul")) {
        state = by_folding(state, data, bytes / 64);
        folded = bytes - bytes % 64;
    }
#endif
    return ~by_tables(state, (const unsigned char *)data + folded, bytes - folded);
}
