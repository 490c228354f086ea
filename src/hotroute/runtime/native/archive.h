/* A plan's container: an uncompressed ZIP, in a file or in memory. Nothing is mapped, so a file may change meanwhile.
 */

#ifndef HOTROUTE_ARCHIVE_H
#define HOTROUTE_ARCHIVE_H

#include "error.h"

typedef struct {
    char name[128];
    uint64_t start, bytes;
    uint32_t checksum;
} Member;

typedef struct {
    const unsigned char *memory; /* Null for a file. */
    int file;
    uint64_t bytes;
    Member *members;
    size_t count;
} Archive;

/* Whether or not these fail, `archive_close` must follow. */
hotroute_status archive_open_file(Archive *archive, const char *path);
hotroute_status archive_open_memory(Archive *archive, const void *memory, size_t bytes);
void archive_close(Archive *archive);

/* Null if there is none of that name. */
const Member *archive_find(const Archive *archive, const char *name);

/* Unchecked bytes. */
hotroute_status archive_read(const Archive *archive, uint64_t start, void *target, size_t bytes);

/* A whole member that has passed its checksum, and then a zero byte. The caller frees it, even after a failure. */
hotroute_status archive_extract(const Archive *archive, const char *name, void **content, size_t *bytes);

/* A checksum of every member's name, length and checksum, which tells two plans apart. */
uint32_t archive_identity(const Archive *archive);

#endif
