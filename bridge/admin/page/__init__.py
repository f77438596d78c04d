"""The admin page. The daemon renders all of it, and a small script keeps an open copy up to date.

render.py     puts the page together, and gives its content security policy
triage.py     how troubled a server is, and what its row in the overview says
advice.py     what to try, for each reason that a server is down or failing
listings.py   which clients and errors a card has room for
addresses.py  the URLs of servers and groups
templates/    page.html holds the overview and a card for each server; a card includes rollout.html
assets/       the style and the script, which go into the page itself, so that it loads nothing else

A server's card has the server's name as its id. Every other id has a colon or a slash, which no name has.
"""
