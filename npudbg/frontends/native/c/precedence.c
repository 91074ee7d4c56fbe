/* Puts this library's thread and file functions before the C library's, where the order of loading has not.

   That is so when only a library of the program links with this one, or when the program opens it later. The other
   objects' tables of imported addresses are then rewritten. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library.h"

struct imports {
    const ElfW(Sym) *symbols;
    const char *names;
    const ElfW(Rela) *lists[2];
    size_t sizes[2];
};

static void *own_handle;
static Dl_info own;

/* Return this library's function of that name, if it stands in front of one of the C library's. */
static void *replacement(const char *name) {
    static const char *const beginnings[] = {
        "pthread_", "sem_", "sched_yield", "sleep", "usleep", "nanosleep", "clock_", "gettimeofday", "syscall", "read",
        "write", "pread", "pwrite", "fread", "fwrite", "recv", "send", "fopen", "access", "wait",
    };
    for (unsigned i = 0; i < sizeof beginnings / sizeof *beginnings; i++) {
        if (strncmp(name, beginnings[i], strlen(beginnings[i])) == 0) {
            void *function = dlsym(own_handle, name);
            Dl_info found;
            return function && dladdr(function, &found) && found.dli_fbase == own.dli_fbase ? function : NULL;
        }
    }
    return NULL;
}

static struct imports imports_of(const ElfW(Dyn) *entry, ElfW(Addr) bias) {
    struct imports found = {0};
    for (; entry->d_tag != DT_NULL; entry++) {
        /* The loader has added the bias to these addresses, except where it could not write them. */
        void *address = (void *)(entry->d_un.d_ptr < bias ? entry->d_un.d_ptr + bias : entry->d_un.d_ptr);
        if (entry->d_tag == DT_SYMTAB) found.symbols = address;
        if (entry->d_tag == DT_STRTAB) found.names = address;
        if (entry->d_tag == DT_JMPREL) found.lists[0] = address;
        if (entry->d_tag == DT_RELA) found.lists[1] = address;
        if (entry->d_tag == DT_PLTRELSZ) found.sizes[0] = entry->d_un.d_val;
        if (entry->d_tag == DT_RELASZ) found.sizes[1] = entry->d_un.d_val;
    }
    return found;
}

static bool is_import(const ElfW(Rela) *relocation) {
#if defined(__x86_64__)
    return ELF64_R_TYPE(relocation->r_info) == R_X86_64_JUMP_SLOT || ELF64_R_TYPE(relocation->r_info) == R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
    return ELF64_R_TYPE(relocation->r_info) == R_AARCH64_JUMP_SLOT || ELF64_R_TYPE(relocation->r_info) == R_AARCH64_GLOB_DAT;
#else
    return false;
#endif
}

static bool is_c_library(const char *path) { return strstr(path, "/libc.so") || strstr(path, "/libpthread.so"); }

static int redirect(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    if (object->dlpi_addr == (ElfW(Addr))own.dli_fbase || is_c_library(object->dlpi_name) || strstr(object->dlpi_name, "/ld-"))
        return 0;
    struct imports imports = {0};
    uintptr_t page_mask = ~(uintptr_t)(getpagesize() - 1), sealed = 0, sealed_end = 0;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        uintptr_t start = object->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_DYNAMIC) imports = imports_of((const ElfW(Dyn) *)start, object->dlpi_addr);
        if (part->p_type == PT_GNU_RELRO) sealed = start & page_mask, sealed_end = (start + part->p_memsz) & page_mask;
    }
    if (sealed < sealed_end && mprotect((void *)sealed, sealed_end - sealed, PROT_READ | PROT_WRITE) != 0) return 0;
    for (int list = 0; list < 2; list++) {
        for (size_t i = 0; i < imports.sizes[list] / sizeof(ElfW(Rela)); i++) {
            const ElfW(Rela) *relocation = &imports.lists[list][i];
            const ElfW(Sym) *symbol = &imports.symbols[ELF64_R_SYM(relocation->r_info)];
            bool is_needed = is_import(relocation) && symbol->st_shndx == SHN_UNDEF;
            void *function = is_needed ? replacement(imports.names + symbol->st_name) : NULL;
            if (function) *(void **)(object->dlpi_addr + relocation->r_offset) = function;
        }
    }
    if (sealed < sealed_end) mprotect((void *)sealed, sealed_end - sealed, PROT_READ);
    return 0;
}

__attribute__((constructor)) void stand_in_front(void) {
    Dl_info first;
    bool is_behind = dladdr(dlsym(RTLD_DEFAULT, "pthread_create"), &first) && is_c_library(first.dli_fname);
    if (is_behind && can_own_python() && dladdr((void *)stand_in_front, &own)) {
        own_handle = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
        if (own_handle) dl_iterate_phdr(redirect, NULL);
    }
}
