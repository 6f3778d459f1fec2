# build.py adds sidebar.yml, and renders a copy of the checkout's pages in _proc.
project:
  type: website

website:
  title: retina_lib
  page-navigation: true
  page-footer: Research software, not a medical device.
  navbar:
    search: true
    left:
      - { text: Read, href: book/index.md }
      - { text: Library, href: book/library.md }
      - { text: Papers, href: book/map.md }
      - { text: Results, href: results/index.md }
      - { text: Manual, href: index.md }
      - { text: API, href: api/index.md }

metadata-files: [sidebar.yml]

execute:
  enabled: false

format:
  html:
    # Neither the default theme nor MathML loads anything from elsewhere.
    html-math-method: mathml
    css: book/styles.css
    toc: true
    toc-depth: 2
    grid: { sidebar-width: 280px, body-width: 940px, margin-width: 200px }
    tbl-colwidths: false
    html-table-processing: none
    format-links: false
