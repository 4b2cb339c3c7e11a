"""Six interfaces that read like real products. With `files`, they are held out of all training and tuning.

A test holds that `varied` draws none of their tool names, listings or sentences. Other words here would be
another version of the benchmark `transfer`.
"""

from tree_tasks.interfaces.scripted import Scripted, ToolWords

PRODUCTS = (
    Scripted(
        "browser",
        "You control a file browser. Somewhere in these folders lies the document that the user lost. Look "
        "through them until it turns up. Opening a folder twice $penalty, and so does leaving the top one.",
        ToolWords(
            "open_folder", "Opens a folder shown in the window.", "folder_name", "Its name, as displayed."
        ),
        ToolWords("parent_folder", "Returns to the enclosing folder."),
        "name",
        inner="Window: $here ($count items)\n$entries",
        dead_end="Window: $here (0 items)\nThis folder is empty.",
        goal="Window: $here\nThe lost document is here.",
        entry="[DIR] $name",
        separator="\n",
        request="The user describes it as $json.",
    ),
    Scripted(
        "website",
        "You are browsing a website, and want the page with the download button. Click one link at a time. "
        'The link "Back" loads the page that you came from. Revisiting a link $penalty.',
        ToolWords("click", "Follows a link on the current page.", "link_text", "The text of the link."),
        "Back",
        "name",
        inner="<h1>$here</h1><ul>$entries</ul>",
        dead_end="<h1>$here</h1><p>No further links on this page.</p>",
        goal="<h1>$here</h1><button>Download</button>",
        entry="<li><a>$name</a></li>",
        separator="",
        request="Your search was $json.",
    ),
    Scripted(
        "phone",
        "You have called a company's phone line, and need to reach a person. Listen to each menu, and press "
        'a key. The key "#" plays the previous menu. Choosing an option that you chose before $penalty.',
        ToolWords(
            "press",
            "Presses a key on the keypad.",
            "key",
            "A digit from the menu, or # for the previous menu.",
        ),
        "#",
        "number",
        inner="You have reached $here. $entries",
        dead_end="You have reached $here. Sorry, nobody can take your call.",
        goal="You have reached $here. An adviser is on the line.",
        entry="For $name, press $number.",
        separator=" ",
        request="You are calling about $json.",
        numbers_are_text=True,
    ),
    Scripted(
        "dungeon",
        "You wander a dungeon in search of the treasure. Each room has doors that lead deeper, and you can "
        "always retreat the way you came. Walking through the same door twice $penalty.",
        ToolWords("walk", "Walk through a door.", "room", "The room behind that door."),
        ToolWords("retreat", "Return to the room you came from."),
        "name",
        inner="You stand in the $here. There is $entries.",
        dead_end="You stand in the $here. The walls are bare, with no other door.",
        goal="You stand in the $here. The treasure glitters before you!",
        entry="a door to the $name",
        separator=" and ",
        request="A note says where it lies: $json.",
    ),
    Scripted(
        "shop",
        "You query the catalogue of an online shop. One category has the product in stock; locate it. "
        "Requesting a category for the second time $penalty.",
        ToolWords(
            "get_category",
            "Fetches a category.",
            "slug",
            'A subcategory from the last response, or "_parent".',
        ),
        "_parent",
        "name",
        inner="category: $here\nsubcategories:\n$entries",
        dead_end="category: $here\nsubcategories: null\nin_stock: false",
        goal="category: $here\nin_stock: true",
        entry="  - slug: $name\n    products: $size",
        separator="\n",
        request="wanted: $json;",
    ),
    Scripted(
        "manual",
        "You consult a long manual for the section that answers the reader's question. Sections contain "
        "subsections. Reading a section again $penalty, so close one only once you are done with it.",
        ToolWords("read_section", "Shows a subsection of the open section.", "row", "Its row in the table."),
        ToolWords("close_section", "Closes the open section, and shows the one around it."),
        "number",
        inner="## $here\n| Row | Subsection |\n| --- | --- |\n$entries",
        dead_end="## $here\nThe text does not mention the question.",
        goal="## $here\nThis section has the answer.",
        entry="| $number | $name |",
        separator="\n",
        request="The question is about $json.",
    ),
)
