/* A plan's local headers hold their members' lengths and checksums, so this walks them, and needs no directory. */

#include "archive.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checksum.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "plans are little-endian");

enum { LOCAL_SIGNATURE = 0x04034B50, DIRECTORY_SIGNATURE = 0x02014B50, ZIP64_FIELD = 1, MOST_MEMBERS = 1 << 17 };

typedef struct __attribute__((packed)) {
    uint32_t signature;
    uint16_t version, flags, compression, time, date;
    uint32_t checksum, stored_bytes, bytes;
    uint16_t name_bytes, extra_bytes;
} LocalHeader;

typedef struct __attribute__((packed)) {
    uint16_t id, bytes;
    uint64_t member_bytes;
} ExtraField;

static hotroute_status cut_short(void) { return damaged("it is cut short"); }

hotroute_status archive_read(const Archive *archive, uint64_t start, void *target, size_t bytes) {
    if (start > archive->bytes || bytes > archive->bytes - start) return cut_short();
    if (archive->memory) return memcpy(target, archive->memory + start, bytes), HOTROUTE_OK;
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(archive->file, (char *)target + done, bytes - done, (off_t)(start + done));
        if (got > 0) done += (size_t)got;
        else if (!got) return cut_short();
        else if (errno != EINTR) return fail(HOTROUTE_IO_ERROR, "Cannot read the plan: %m");
    }
    return HOTROUTE_OK;
}

static hotroute_status read_member(const Archive *archive, uint64_t at, const LocalHeader *header, Member *member) {
    *member = (Member){.bytes = header->bytes, .checksum = header->checksum};
    at += sizeof *header;
    size_t kept = header->name_bytes < sizeof member->name ? header->name_bytes : sizeof member->name - 1;
    TRY(archive_read(archive, at, member->name, kept));
    member->start = (at += header->name_bytes) + header->extra_bytes;
    for (ExtraField field; at + sizeof field <= member->start; at += 4 + field.bytes) {
        TRY(archive_read(archive, at, &field, sizeof field));
        if (field.id == ZIP64_FIELD) member->bytes = field.member_bytes;
    }
    if (header->compression) return damaged("its member %s is compressed", member->name);
    if (member->start > archive->bytes || member->bytes > archive->bytes - member->start) return cut_short();
    return HOTROUTE_OK;
}

static hotroute_status list_members(Archive *archive) {
    struct __attribute__((packed)) {
        LocalHeader header;
        char name[13];
    } first = {0};
    if (archive->bytes >= sizeof first) TRY(archive_read(archive, 0, &first, sizeof first));
    if (first.header.signature != LOCAL_SIGNATURE || memcmp(first.name, "manifest.json", sizeof first.name))
        return fail(HOTROUTE_DAMAGED_PLAN,
                    "This is not a hotroute plan; `hotroute build` makes one from an ONNX model");
    for (uint64_t at = 0, room = 0;;) {
        LocalHeader header;
        TRY(archive_read(archive, at, &header, sizeof header));
        if (header.signature == DIRECTORY_SIGNATURE) return HOTROUTE_OK;
        if (header.signature != LOCAL_SIGNATURE) return damaged("a member is not where the one before it ends");
        if (archive->count == MOST_MEMBERS) return damaged("it has too many members");
        if (archive->count == room) {
            Member *members = realloc(archive->members, (room = 2 * room + 16) * sizeof *members);
            if (!members) return no_memory();
            archive->members = members;
        }
        Member *member = &archive->members[archive->count++];
        TRY(read_member(archive, at, &header, member));
        at = member->start + member->bytes;
    }
}

hotroute_status archive_open_file(Archive *archive, const char *path) {
    *archive = (Archive){.file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat facts;
    if (archive->file < 0 || fstat(archive->file, &facts))
        return fail(HOTROUTE_IO_ERROR, "Cannot read the plan %s: %m; check the path", path);
    if (!S_ISREG(facts.st_mode)) return fail(HOTROUTE_IO_ERROR, "Cannot read the plan %s: it is not a file", path);
    archive->bytes = (uint64_t)facts.st_size;
    return list_members(archive);
}

hotroute_status archive_open_memory(Archive *archive, const void *memory, size_t bytes) {
    *archive = (Archive){.memory = memory, .file = -1, .bytes = bytes};
    return list_members(archive);
}

void archive_close(Archive *archive) {
    if (archive->file >= 0) close(archive->file);
    free(archive->members);
}

const Member *archive_find(const Archive *archive, const char *name) {
    for (size_t index = 0; index < archive->count; index++)
        if (!strcmp(archive->members[index].name, name)) return &archive->members[index];
    return NULL;
}

hotroute_status archive_extract(const Archive *archive, const char *name, void **content, size_t *bytes) {
    *content = NULL;
    const Member *member = archive_find(archive, name);
    if (!member) return damaged("its member %s is missing", name);
    if (!(*content = calloc((*bytes = member->bytes) + 1, 1))) return no_memory();
    TRY(archive_read(archive, member->start, *content, *bytes));
    if (checksum(0, *content, *bytes) != member->checksum) return damaged("its member %s fails its checksum", name);
    return HOTROUTE_OK;
}

uint32_t archive_identity(const Archive *archive) {
    uint32_t identity = 0;
    for (const Member *member = archive->members; member < archive->members + archive->count; member++) {
        char line[sizeof member->name + 40];
        int length = sprintf(line, "%s %" PRIu64 " %" PRIu32 "\n", member->name, member->bytes, member->checksum);
        identity = checksum(identity, line, (size_t)length);
    }
    return identity;
}
