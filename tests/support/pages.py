from html.parser import HTMLParser


class Page(HTMLParser):
    """Holds a report's elements, as (name, attributes), and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data + " "

    def is_inert(self):
        names = {name for name, _ in self.elements}
        attributes = {key for _, attributes in self.elements for key in attributes}
        loads = names & {"script", "img", "link", "iframe", "a"} or attributes & {"src", "href"}
        return not loads and not any(key.startswith("on") for key in attributes) and self.text.isascii()
