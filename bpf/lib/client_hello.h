/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* This ClientHello parser can stop at any byte, so the message may span any packets and TLS records. */
#pragma once
#include "include/maps.h"
#include "include/reasons.h"

#define HELLO_LIMIT 16384
#define RECORD_LIMIT 16384
#define RECORD_HEADER 5
#define NAME_LIMIT 254		      /* This includes a trailing dot. */
#define HELLO_STEPS (HELLO_LIMIT * 8) /* This is enough for a ClientHello in one-byte records. */

/* This names the field that is read next. */
enum hello_field {
	MESSAGE_TYPE,
	MESSAGE_LENGTH,
	SESSION_LENGTH,
	CIPHERS_LENGTH,
	COMPRESSION_LENGTH,
	EXTENSIONS_LENGTH,
	EXTENSION_TYPE,
	OTHER_EXTENSION_LENGTH,
	NAME_EXTENSION_LENGTH,
	NAME_LIST_LENGTH,
	NAME_TYPE,
	NAME_LENGTH,
	NAME_TEXT,
};

struct hello {
	u32 at, end;	 /* This part of the packet is still to be read. */
	u32 header_read; /* This much of the current record's header has been read. */
	u32 record_left;
	u32 message_left;
	u32 field, field_read, value;
	u32 skip;
	u32 name_left; /* This much is left of the server_name extension. */
	u32 name_length;
	u32 digest;
	u32 held;   /* The first packet had this length when it was last held back. */
	u8 fault;   /* This is a reason, or 0. */
	u8 named;   /* The SNI is complete. */
	u8 checked; /* The SNI was accepted. */
	u8 done;
	struct name_key name;
};

INLINE void read_record_header(struct hello *hello, u8 byte)
{
	u32 index = hello->header_read++;
	if ((index == 0 && byte != 22) || (index == 1 && byte != 3))
		hello->fault = NOT_TLS;
	if (index == 3)
		hello->record_left = byte << 8;
	if (index == 4) {
		hello->record_left |= byte;
		if (!hello->record_left || hello->record_left > RECORD_LIMIT)
			hello->fault = NOT_TLS;
	}
}

INLINE void read_name(struct hello *hello, u8 byte)
{
	bool last = !--hello->name_left;
	if (!byte)
		hello->fault = NOT_TLS;
	if (byte >= 'A' && byte <= 'Z')
		byte += 'a' - 'A';
	if (!(last && byte == '.'))
		hello->name.text[hello->name_length++ & 255] = byte;
	hello->digest = (hello->digest ^ byte) * 16777619 + 1;
	if (last) {
		hello->named = true;
		hello->field = EXTENSION_TYPE;
	}
}

INLINE u32 field_width(u32 field)
{
	if (field == MESSAGE_LENGTH)
		return 3;
	return field == MESSAGE_TYPE || field == SESSION_LENGTH || field == COMPRESSION_LENGTH || field == NAME_TYPE ?
		       1 :
		       2;
}

/* Act on a complete number. Return false if no ClientHello could hold it. */
INLINE bool take_field(struct hello *hello, u32 field, u32 value)
{
	hello->field = field + 1;
	switch (field) {
	case MESSAGE_TYPE:
		return value == 1;
	case MESSAGE_LENGTH:
		hello->message_left = value;
		hello->skip = 2 + 32; /* Skip the version and the random bytes. */
		if (value > HELLO_LIMIT - 4)
			hello->fault = HELLO_TOO_LONG;
		return true;
	case EXTENSIONS_LENGTH:
		return value == hello->message_left;
	case EXTENSION_TYPE:
		if (value)
			return true;
		hello->field = NAME_EXTENSION_LENGTH;
		return !hello->named; /* If there were two names, a server might read the other. */
	case NAME_EXTENSION_LENGTH:
		hello->name_left = value;
		return value <= hello->message_left;
	case NAME_LIST_LENGTH:
		return value + 2 == hello->name_left;
	case NAME_TYPE:
		return value == 0;
	case NAME_LENGTH:
		hello->name_left -= 5;
		return value == hello->name_left && value && value <= NAME_LIMIT;
	case OTHER_EXTENSION_LENGTH:
		hello->field = EXTENSION_TYPE;
	}
	hello->skip = value;
	return true;
}

INLINE void read_field(struct hello *hello, u8 byte)
{
	u32 field = hello->field, value = hello->value << 8 | byte;
	hello->value = value;
	if (++hello->field_read < field_width(field))
		return;
	hello->value = hello->field_read = 0;
	if (!take_field(hello, field, value))
		hello->fault = NOT_TLS;
}

INLINE void consume(struct hello *hello, u32 length)
{
	hello->at += length;
	hello->message_left -= length;
	hello->record_left -= length;
	if (!hello->record_left)
		hello->header_read = 0;
}

struct hello_reader {
	skb_ctx *skb;
	struct hello *hello;
};

/* Read one byte, or skip several. Return 1 to stop the loop. */
static long hello_step(u64 index, struct hello_reader *reader)
{
	struct hello *hello = reader->hello;
	u8 byte = 0;
	if (hello->at >= hello->end)
		return 1;

	if (hello->header_read == RECORD_HEADER && hello->skip) {
		u32 length = hello->end - hello->at;
		length = hello->skip < length ? hello->skip : length;
		length = hello->record_left < length ? hello->record_left : length;
		hello->skip -= length;
		consume(hello, length);
	} else if (bpf_skb_load_bytes(reader->skb, hello->at, &byte, 1)) {
		hello->fault = MALFORMED_PACKET;
	} else if (hello->header_read < RECORD_HEADER) {
		hello->at++;
		read_record_header(hello, byte);
	} else {
		consume(hello, 1);
		if (hello->field == NAME_TEXT)
			read_name(hello, byte);
		else
			read_field(hello, byte);
	}

	if (hello->fault)
		return 1;
	if (hello->field <= MESSAGE_LENGTH || hello->skip < hello->message_left)
		return 0;
	/* The message ends with what is being skipped, which is right only between extensions. */
	if (hello->skip > hello->message_left || hello->field_read ||
	    (hello->field != EXTENSION_TYPE && hello->field != EXTENSIONS_LENGTH))
		hello->fault = NOT_TLS;
	else if (!hello->skip)
		hello->done = true;
	return hello->fault || hello->done ? 1 : 0;
}

/* Read the next bytes of the stream, which are at [at, end) in the packet. */
INLINE void read_client_hello(skb_ctx *skb, struct hello *hello, u32 at, u32 end)
{
	struct hello_reader reader = { skb, hello };
	hello->at = at;
	hello->end = end;
	bpf_loop(HELLO_STEPS, hello_step, &reader, 0);
}
