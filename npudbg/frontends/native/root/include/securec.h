/* npudbg's stand-in for the bounds-checked string functions that come with the vendor's toolkit. */
#ifndef NPUDBG_SECUREC_H
#define NPUDBG_SECUREC_H

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EOK 0
typedef int errno_t;

static inline errno_t memmove_s(void *to, size_t room, const void *from, size_t count) {
    if (!to || !from) return EINVAL;
    if (room == 0 || count > room) return ERANGE;
    memmove(to, from, count);
    return EOK;
}

static inline errno_t memcpy_s(void *to, size_t room, const void *from, size_t count) {
    return memmove_s(to, room, from, count);
}

static inline errno_t memset_s(void *to, size_t room, int value, size_t count) {
    if (!to) return EINVAL;
    memset(to, value, count < room ? count : room);
    return room == 0 || count > room ? ERANGE : EOK;
}

static inline errno_t strncpy_s(char *to, size_t room, const char *from, size_t count) {
    size_t length = 0;
    if (!to || !from) return EINVAL;
    if (room == 0) return ERANGE;
    while (length < count && from[length]) length++;
    to[0] = '\0';
    if (length >= room) return ERANGE;
    memmove(to, from, length);
    to[length] = '\0';
    return EOK;
}

static inline errno_t strcpy_s(char *to, size_t room, const char *from) { return strncpy_s(to, room, from, room); }

static inline errno_t strncat_s(char *to, size_t room, const char *from, size_t count) {
    size_t length = 0;
    if (!to) return EINVAL;
    while (length < room && to[length]) length++;
    return strncpy_s(to + length, room - length, from, count);
}

static inline errno_t strcat_s(char *to, size_t room, const char *from) { return strncat_s(to, room, from, room); }

/* These return the text's length, or -1 if it had to be cut. */

static inline int vsnprintf_s(char *to, size_t room, size_t count, const char *format, va_list values) {
    size_t limit = count < room ? count + 1 : room;
    int length = to && format && room ? vsnprintf(to, limit, format, values) : -1;
    return length >= 0 && (size_t)length < limit ? length : -1;
}

static inline int vsprintf_s(char *to, size_t room, const char *format, va_list values) {
    return vsnprintf_s(to, room, room, format, values);
}

static inline int snprintf_s(char *to, size_t room, size_t count, const char *format, ...) {
    va_list values;
    int length;
    va_start(values, format);
    length = vsnprintf_s(to, room, count, format, values);
    va_end(values);
    return length;
}

static inline int sprintf_s(char *to, size_t room, const char *format, ...) {
    va_list values;
    int length;
    va_start(values, format);
    length = vsprintf_s(to, room, format, values);
    va_end(values);
    return length;
}

#endif
