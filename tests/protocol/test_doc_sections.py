from doc_sections import PAGES, SECTIONS, current


def test_the_diagrams_and_tables_in_the_manual_are_current():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in SECTIONS if f"<!-- generated: {name} -->" not in text] == []
    assert text == current(text), "run: python tests/protocol/doc_sections.py"
