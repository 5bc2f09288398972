/* The command line gives BOOT, where the core looks for its vectors, and RAM, the start of 16 MiB. */
ENTRY(reset)
SECTIONS {
    .text BOOT : { KEEP(*(.vectors)) *(.text*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .rodata RAM : { *(.rodata*) }
    .data : { *(.data*) }
    .bss : { *(.bss*) *(COMMON) }
    end = .;
    stack_top = RAM + 16M;
}
