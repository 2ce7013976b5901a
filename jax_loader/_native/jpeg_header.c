/* Reads the headers of plain JPEGs. `many_headers.py` says which those are. */
#include <stdint.h>
#include <string.h>

/* `many_headers.py` declares and explains this structure. */
typedef struct {
    int64_t height, width, orientation, ended;
} Header;

typedef struct {
    const uint8_t *bytes;
    int64_t size;
} Span;

enum { START = 0xFFD8, END = 0xFFD9, SCAN = 0xFFDA, EXIF = 0xFFE1, ORIENTATION = 0x0112, SHORT = 3, FILES_AHEAD = 8 };

static int64_t number(const uint8_t *bytes, int size, int big_endian) {
    int64_t value = 0;
    for (int at = 0; at < size; at++) value = value << 8 | bytes[big_endian ? at : size - 1 - at];
    return value;
}

static int is_frame(int64_t marker) { return marker >= 0xFFC0 && marker <= 0xFFC2; }

/* Whether a frame has one or three channels of 8 bits. */
static int is_grey_or_colour(const uint8_t *body, int64_t length) {
    return (length == 9 || length == 15) && body[0] == 8 && length == 6 + 3 * body[5];
}

/* Tables, a restart interval, a comment or an application's data. */
static int is_common(int64_t marker) {
    return marker == 0xFFC4 || marker == 0xFFDB || marker == 0xFFDD || marker == 0xFFFE || marker >> 4 == 0xFFE;
}

/* From the first directory of an EXIF segment, or 0 if that cannot be read. */
static int64_t orientation_in(const uint8_t *tiff, int64_t size) {
    if (size < 8 || (memcmp(tiff, "MM\0*", 4) && memcmp(tiff, "II*\0", 4))) return 0;
    int big = tiff[0] == 'M';
    int64_t directory = number(tiff + 4, 4, big);
    if (directory + 2 > size) return 0;
    int64_t end = directory + 2 + 12 * number(tiff + directory, 2, big);
    for (int64_t at = directory + 2; at < end; at += 12) {
        if (at + 12 > size) return 0;
        if (number(tiff + at, 2, big) != ORIENTATION) continue;
        int64_t value = number(tiff + at + 8, 2, big);
        return number(tiff + at + 2, 2, big) != SHORT ? 0 : value >= 1 && value <= 8 ? value : 1;
    }
    return 1;
}

static Header header_of(const uint8_t *file, int64_t size) {
    Header header = {.orientation = 1}, none = {0};
    int frames = 0, exif_segments = 0;
    if (size < 4 || number(file, 2, 1) != START) return none;
    for (int64_t at = 2; at + 4 <= size;) {
        int64_t marker = number(file + at, 2, 1), length = number(file + at + 2, 2, 1) - 2;
        const uint8_t *body = file + at + 4;
        if (length < 0 || at + 4 + length > size) return none;
        if (marker == SCAN) {
            header.ended = number(file + size - 2, 2, 1) == END;
            return header.height && header.width && length >= 6 ? header : none;
        }
        if (is_frame(marker)) {
            if (frames++ || !is_grey_or_colour(body, length)) return none;
            header.height = number(body + 1, 2, 1), header.width = number(body + 3, 2, 1);
        } else if (!is_common(marker)) {
            return none;
        } else if (marker == EXIF && length >= 6 && !memcmp(body, "Exif\0\0", 6)) {
            if (exif_segments++ || !(header.orientation = orientation_in(body + 6, length - 6))) return none;
        }
        at += 4 + length;
    }
    return none;
}

void read_jpeg_headers(const Span *files, int64_t count, Header *headers) {
    for (int64_t at = 0; at < count; at++) {
        if (at + FILES_AHEAD < count) { /* Waiting for memory is most of the work. */
            Span later = files[at + FILES_AHEAD];
            for (int64_t line = 0; line < later.size && line < 640; line += 64) __builtin_prefetch(later.bytes + line);
            if (later.size) __builtin_prefetch(later.bytes + later.size - 1);
        }
        headers[at] = header_of(files[at].bytes, files[at].size);
    }
}
