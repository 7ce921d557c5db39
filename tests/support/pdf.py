"""Generating PDF files for the attachment and retrieval tests."""

import io

lazy from pypdf import PdfWriter
lazy from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def build_pdf(text):
    """Return the bytes of a one-page PDF that contains `text`."""

    def build_dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, stream, output = PdfWriter(), DecodedStreamObject(), io.BytesIO()
    font = build_dictionary(
        Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica")
    )
    stream.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
    page = writer.add_blank_page(400, 200)
    page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F1=font))
    page.replace_contents(stream)
    writer.write(output)
    return output.getvalue()
